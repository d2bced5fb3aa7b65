"""The functions that ask a model a question: `infer`, `decode`, `sample` and the like."""
