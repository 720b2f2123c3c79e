# For causal language models, with no training: one calibrate(). See docs/accuracy.md.
version: 1
rules:
  - type: quantize
    targets: '\.(layers|h)\.\d+\.|lm_head'
    bits: 4
    group_size: 64
    symmetric: false
    rounding: gptq
