# For BERT and its relatives: blocks 90% sparse, then blocks and word embeddings in 4 bits.
version: 1
rules:
  - type: prune
    targets: '\.layer\.'
    sparsity: 0.9
    schedule: {end: 0.6, every: 10}
  - type: quantize
    targets: '\.layer\.|word_embeddings'
    bits: 4
    schedule: {start: 0.8}
