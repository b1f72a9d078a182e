"""Operations on tensors: lookups, their gradients and row updates, compiled and portable."""
