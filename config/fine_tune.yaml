# Does a pretrained ResNet-18 beat the same network from scratch, on 200 photos?
# First write the photos: python examples/few_photos.py data/photos
results: results/fine_tune

datasets:
  photos: {kind: images, source: data/photos}

experiments:
  resnet:
    task: cnn
    dataset: photos
    world_size: 2
    epochs: 8
    global_batch: 20
    micro_batch: 10
    evaluate_every: 0
    optimizer: {name: adamw, lr: 1e-3, groups: [{match: "network.fc.*", lr: 1e-2}]}
    schedule: {name: cosine, warmup_steps: 6, final_share: 0}
    model: {architecture: resnet18, resize: 96, augment: [flip]}
    variants:
      scratch: {}
      pretrained: {model.pretrained: timm/resnet18.a1_in1k}
    sweep: {seed: [1, 2, 3]}
