# ViT as in the one accuracy curve of Nokhwal et al.'s repository: 45,000 training images, and 15 batches of 70 to a step.
# Their rate, weight decay and split are those of a widely copied recipe for ViT on CIFAR-10. So the weights and the
# crops are that recipe's, and the rest is the default of transformers' Trainer, which they used.
question: What does ViT-B/16 score on CIFAR-10 after as few steps as in Nokhwal et al.'s curve?
base:
  preset: switches_auto
  model: {name: timm/vit_base_patch16_224.orig_in21k, pretrained: true, weights: "${model.weights}"}
  data: {name: cifar10, holdout: 0.1, image_size: 224, augment: [crop, flip], crop_area: 0.08}
  train: {epochs: 10, batch_size: 70, accumulation: 15, compile: false, cudnn_benchmark: false}
  optim:
    name: adamw
    lr: 2.0e-5
    weight_decay: 0.01
    decay_norms_and_biases: false
    schedule: linear
    warmup_epochs: 0
    label_smoothing: 0
    clip: 1.0
variants:
  few-steps: {}
