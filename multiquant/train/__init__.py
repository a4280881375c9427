"""`fit`: the training loop, on one worker or several."""
