AugmentedImages = Jitter = RecordedTransitions = None
