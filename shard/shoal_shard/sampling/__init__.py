"""From logits to tokens: the processors, the noise, and logprobs."""
