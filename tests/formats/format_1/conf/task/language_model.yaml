# Windows of tokens: cross-entropy per token.
_target_: evenstep_lab.language.NextToken
