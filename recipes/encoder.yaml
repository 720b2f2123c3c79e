# For BERT and its relatives: calibrate, distil, and calibrate again. See docs/accuracy.md.
version: 1
rules:
  - type: prune
    targets: '\.layers?\.\d+\.'
    sparsity: 0.9
    criterion: refit
    scope: global
  # From the start, so that the blocks learn to read the rounded entries.
  - type: quantize
    targets: word_embeddings
    bits: 4
    symmetric: false
    rounding: gptq
  # After the last step, so that training can move the weights freely.
  - type: quantize
    targets: '\.layers?\.\d+\.'
    bits: 4
    rounding: gptq
    schedule: {start: 1.0}
