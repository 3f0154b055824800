"""Speed: a fair timer, and `headway bench`'s steps."""
