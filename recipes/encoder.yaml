# For BERT and its relatives: calibrate, distil, and calibrate again. See docs/accuracy.md.
version: 1
rules:
  - type: prune
    targets: '\.layers?\.\d+\.'
    sparsity: 0.9
    criterion: refit
    scope: global
  # Quantize the embedding from the start, so that training adapts the blocks to it.
  - type: quantize
    targets: word_embeddings
    bits: 4
    symmetric: false
    rounding: gptq
  # Quantize the blocks after the last step, so that they train in full precision.
  - type: quantize
    targets: '\.layers?\.\d+\.'
    bits: 4
    rounding: gptq
    schedule: {start: 1.0}
