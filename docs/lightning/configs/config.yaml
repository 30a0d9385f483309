defaults:
  - /model: classifier
  - /data@dataset: digits
schedule: {steps: 8epochs}
