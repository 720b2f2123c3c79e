# For BERT and its relatives: calibrate, distil, and calibrate again. See docs/accuracy.md.
version: 1
rules:
  - type: prune
    targets: '\.layers?\.\d+\.'
    sparsity: 0.9
    criterion: refit
    scope: global
  # Round the blocks' inputs from the start, so that calibration and training adapt to it.
  - type: quantize_activations
    targets: '\.layers?\.\d+\.'
    symmetric: false
  # Quantize the embedding from the start, so that training adapts the blocks to it.
  - type: quantize
    targets: word_embeddings
    bits: 4
    symmetric: false
    rounding: gptq
  # Quantize the blocks' weights after the last step, so that they train in full precision.
  - type: quantize
    targets: '\.layers?\.\d+\.'
    bits: 4
    group_size: 256
    rounding: gptq
    schedule: {start: 1.0}
