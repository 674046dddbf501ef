// The gates of the LSTM and the GRU, for one vector of hidden features. luxpy/kernels/recurrent.py has the same
// formulas.
//
// A cell multiplies the row [x, 1, h] by its stacked weights, so the 1 adds the bias. The result `z[product][gate]`
// holds the pre-activations, with `hidden` columns per gate. `kept` holds the residuals, which are the values that the
// backward pass needs besides the carry. The prefix `d_` marks the gradient with respect to a value.

struct Lstm {
  static constexpr int kGates = 4, kCarries = 2, kKept = 4;
  static constexpr int kProducts = 1;  // one matrix product, with the whole row [x, 1, h]

  static void forward(const Vector z[1][4], Vector carry[2], Vector kept[4]) {
    const Vector i = sigmoid(z[0][0]), f = sigmoid(z[0][1]), g = tanh(z[0][2]), o = sigmoid(z[0][3]);
    carry[1] = f * carry[1] + i * g;
    carry[0] = o * tanh(carry[1]);
    kept[0] = i, kept[1] = f, kept[2] = g, kept[3] = o;
  }

  // Replaces the gradient of the new carry by that of the old carry. The caller adds the term that passes through the
  // matrix product, which it computes from `d_z`.
  static void backward(const Vector old[2], const Vector kept[4], Vector d_carry[2], Vector d_z[1][4]) {
    const Vector i = kept[0], f = kept[1], g = kept[2], o = kept[3];
    const Vector tanh_c = tanh(f * old[1] + i * g);
    const Vector d_c = d_carry[1] + d_carry[0] * (o * (1.0f - tanh_c * tanh_c));
    d_z[0][0] = d_c * (g * i * (1.0f - i));
    d_z[0][1] = d_c * (old[1] * f * (1.0f - f));
    d_z[0][2] = d_c * (i * (1.0f - g * g));
    d_z[0][3] = d_carry[0] * (tanh_c * o * (1.0f - o));
    d_carry[0] = Vector{};
    d_carry[1] = d_c * f;
  }
};

struct Gru {
  static constexpr int kGates = 3, kCarries = 1, kKept = 4;
  static constexpr int kProducts = 2;  // two matrix products, with [x, 1] and with [1, h]

  static void forward(const Vector z[2][3], Vector carry[1], Vector kept[4]) {
    const Vector reset = sigmoid(z[0][0] + z[1][0]), update = sigmoid(z[0][1] + z[1][1]);
    const Vector n = tanh(z[0][2] + reset * z[1][2]);
    carry[0] = (1.0f - update) * n + update * carry[0];
    kept[0] = reset, kept[1] = update, kept[2] = n, kept[3] = z[1][2];
  }

  static void backward(const Vector old[1], const Vector kept[4], Vector d_carry[1], Vector d_z[2][3]) {
    const Vector reset = kept[0], update = kept[1], n = kept[2], from_h = kept[3], d_h = d_carry[0];
    d_z[0][2] = (d_h - update * d_h) * ((1.0f - n) * (1.0f + n));
    d_z[1][2] = d_z[0][2] * reset;
    d_z[0][0] = d_z[1][0] = d_z[0][2] * from_h * (reset * (1.0f - reset));
    d_z[0][1] = d_z[1][1] = d_h * (old[0] - n) * (update * (1.0f - update));
    d_carry[0] = d_h * update;
  }
};
