extends: _published
source: 'Nokhwal et al., "Accelerating Neural Network Training: A Brief Review" (arXiv 2312.10024), and its code'
notes:
  - The source compares all three switches off with all three on. The cells between show which one earns the gain.
  - Accumulation multiplies the effective batch and leaves the learning rate as it is.
  - >-
    The source's hours are of its own hardware, so only their ratio is a claim. Its F1 is not checked, as for ResNet-50
    it equals the accuracy.
base: {train.num_workers: 2}
