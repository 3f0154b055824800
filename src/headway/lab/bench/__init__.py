"""Speed: a fair timer, `headway bench`'s steps, and `headway check`."""
