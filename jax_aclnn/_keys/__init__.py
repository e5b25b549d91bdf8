"""Raw keys of 64 bits: encoding them, hashing them, and mapping them to ids."""
