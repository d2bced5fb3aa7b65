"""What users ask: infer, decode, exact, sample and k_best."""
