question: How fast is this config, and how accurate?
variants:
  single: {}
