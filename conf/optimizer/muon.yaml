# Muon for the hidden layers' matrices, and AdamW for the other parameters.
name: muon
