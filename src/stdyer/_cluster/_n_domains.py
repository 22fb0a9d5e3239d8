def choose_n_domains(n, profiles, rng): return n, None
