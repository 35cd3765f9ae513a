"""`quantize --tune`, `--bits` and `--max-kl`: the codes and formats that change the model's predictions least.

`search` is the way in. It takes these steps, each a layer at a time:

1. `data` and `seeds`: the model writes its own calibration text.
2. `rotation`: for 4 bits, an equivalent model whose weights have no outliers.
3. `curvature`: a backward pass measures how the KL grows with each matrix's error.
4. `allocation`: from that, a format for each part.
5. `sweep`: a forward pass corrects each matrix for the errors before it, and `rounding` chooses its codes.
"""
