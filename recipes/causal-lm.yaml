# For causal language models: needs one calibrate() call and no training. See docs/accuracy.md.
version: 1
rules:
  - type: quantize
    targets: '\.(layers|h)\.\d+\.'
    bits: 4
    group_size: 32
    symmetric: false
    rounding: gptq
  # The output head keeps 8 bits: its errors go straight into the logits, with no later layer to
  # absorb them.
  - type: quantize
    targets: 'lm_head|embed_tokens|embed_in|embed_out|wte'
    bits: 8
