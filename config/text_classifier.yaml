# A pretrained encoder learns to classify text, on one core.
# First write the reviews: python examples/text_classifier.py data/reviews
results: results/text_classifier

datasets:
  reviews: {kind: text, source: data/reviews/labelled.csv, keep: [label]}

experiments:
  sentiment:
    task: examples/text_classifier.py:TextClassifier
    dataset: reviews
    epochs: 3
    global_batch: 16
    micro_batch: 16
    optimizer: {name: adamw, lr: 1e-4}
    model: {name: sentence-transformers/all-MiniLM-L6-v2, classes: [negative, positive]}
