_target_: torch.nn.Embedding
num_embeddings: 10
embedding_dim: 10
