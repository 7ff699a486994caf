"""Operations on tensors that several backends share. They import only torch and triton."""
