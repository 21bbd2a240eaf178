"""What every op shares. Each op is described by one `Spec`, from which `define` builds the rest."""
