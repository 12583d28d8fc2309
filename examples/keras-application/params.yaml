models:
  resnet50v2:
    framework: tensorflow
    source: keras.applications:ResNet50V2
    args: {weights: imagenet, classifier_activation: null}
    data: models/photos.py:samples

engines:
  resnet50v2-fp16:
    model: resnet50v2
    precision: fp16
