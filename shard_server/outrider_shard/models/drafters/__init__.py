"""Draft heads: small networks that propose tokens from the target model's hidden states."""
