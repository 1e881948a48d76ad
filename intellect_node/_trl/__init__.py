"""`GRPOTrainer`: TRL's arguments, with TRL's meaning, as a call of `train`.

TRL, transformers and PEFT are the caller's, and are imported only once they are needed.
"""
