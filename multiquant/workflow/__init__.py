"""What users call on whole models: quantizing, training, evaluating and saving."""
