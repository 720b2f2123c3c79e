# For BERT and its relatives. Calibrate, distil, and calibrate again: see docs/accuracy.md.
version: 1
rules:
  - type: prune
    targets: '\.layers?\.\d+\.'
    sparsity: 0.9
    criterion: refit
    scope: global
  - type: quantize
    targets: '\.layers?\.\d+\.|word_embeddings'
    bits: 4
    symmetric: false
    rounding: gptq
    schedule: {start: 1.0}
