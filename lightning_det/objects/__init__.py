"""Reading, copying and seeding what users hold: generators, plain values, and the search for them."""
