"""Who trains which rows, in rounds of what length."""
