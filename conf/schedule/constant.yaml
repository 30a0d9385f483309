# One phase at the peak rate.
phases: {}
