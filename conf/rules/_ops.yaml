# How a partition splits the inputs of common ops, in order, and merges their output. The first
# split repeats for an op that takes a list. Beside `row` and `broadcast` there are:
#   aligned: by row if it has the output's rows, and else broadcast
#   axis:    a constant that must leave the first axis alone; it is broadcast
elementwise:
  ops: [Identity, StopGradient, Cast, Relu, Relu6, Elu, Selu, LeakyRelu, Softplus, Softsign,
        Sigmoid, Tanh, Erf, Erfc, Neg, Abs, Sign, Exp, Log, Log1p, Sqrt, Rsqrt, Square, Reciprocal,
        Sin, Cos, Floor, LogicalNot, AddN, Bucketize, StringToHashBucketFast, MaxPool, AvgPool]
  split: [row]
  merge: concat

broadcasting:
  ops: [Add, AddV2, Sub, Mul, RealDiv, DivNoNan, Pow, Maximum, Minimum, SquaredDifference, Less,
        LessEqual, Greater, GreaterEqual, LogicalAnd, LogicalOr, SelectV2]
  split: [aligned]
  merge: concat

layers:
  ops: [MatMul, BiasAdd, Conv2D, DepthwiseConv2dNative]
  attrs: {transpose_a: false}
  split: [row, broadcast]
  merge: concat

normalising:
  ops: [Softmax, LogSoftmax]
  least_rank: 2
  split: [row]
  merge: concat

along_an_axis:
  ops: [Sum, Mean, Max, Min, Prod, ArgMax, ConcatV2]
  split: [row, axis]
  merge: concat
