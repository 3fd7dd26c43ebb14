"""Video decoding and encoding through PyAV. Recordings and live feeds are decoded as a video player displays them."""
