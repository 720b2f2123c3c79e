# For causal language models: needs one calibrate() call and no training. See docs/accuracy.md.
version: 1
rules:
  - type: quantize
    targets: '\.(layers|h)\.\d+\.'
    bits: 4
    group_size: 32
    symmetric: false
    rounding: gptq
  # Round the blocks' inputs, so that they multiply in integers. If that hurts a model with large
  # outlier features, exclude the layers that read them, typically down_proj.
  - type: quantize_activations
    targets: '\.(layers|h)\.\d+\.'
    symmetric: false
  # The output head keeps 8 bits: its errors go straight into the logits, with no later layer to
  # absorb them.
  - type: quantize
    targets: 'lm_head|embed_tokens|embed_in|embed_out|wte'
    bits: 8
