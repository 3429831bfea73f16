"""A failure here means that TensorFlow changed what graphopt/formats/tf_private.py relies on."""

import gc

import tensorflow as tf
from tensorflow.python.eager import context

from graphopt import tf_private
from graphopt.formats.saved_model import read_saved_model


def test_the_class_of_functions_and_its_retracing_flag():
    function = tf.function(lambda: 0, reduce_retracing=True)
    assert type(function) is tf_private.Function
    assert tf_private.reduces_retracing(function)
    assert not tf_private.reduces_retracing(tf.function(lambda: 0))


def test_one_function_can_take_the_parameters_of_another():
    source = tf.function(lambda x, y=2.0: x * y, input_signature=[tf.TensorSpec([])])
    target = tf.function(lambda *args: sum(args))
    tf_private.copy_parameters(source, target)
    assert target.input_signature == source.input_signature
    assert target(x=3) == 5.0


def test_a_trace_knows_when_it_is_compiled_or_saved(tmp_path):
    seen = []

    def note():
        seen.append((tf_private.is_compiling(), tf_private.is_saving()))

    tf.function(note)(), tf.function(note, jit_compile=True)()
    module = tf.Module()
    module.note = tf.function(note, input_signature=[])
    tf.saved_model.save(module, tmp_path)
    assert seen[:3] == [(False, False), (True, False), (False, True)]


def test_a_handle_tells_of_its_variable():
    held = tf_private.variable_behind(tf.Variable(tf.zeros([2, 3], tf.int64)).handle)
    assert (held.dtype, tf.TensorShape(held.shape)) == (tf.int64.as_datatype_enum, [2, 3])
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
    assert tf_private.variable_behind(table.resource_handle) is None


def test_slots_made_beforehand_save_a_trace():
    weight, optimizer = tf.Variable(1.0), tf.compat.v1.train.AdagradOptimizer(0.1)
    tf_private.create_slots(optimizer, [weight])

    @tf.function
    def step():
        optimizer.apply_gradients([(1.0, weight)])

    step()
    assert step.experimental_get_tracing_count() == 1


def test_a_redirected_call_keeps_its_gradient_and_frees_its_function():
    square = tf.function(lambda x: x * x)

    @tf.function
    def outer(x):
        result = square(x)
        (function,) = tf_private.functions_of(result.graph)
        added = type(function).FromString(function.SerializeToString())
        added.signature.name, added.node_def[0].op = "graphopt_test_double", "AddV2"
        tf_private.redirect_call(result.op, added.signature.name, [added])
        return result

    x = tf.constant(5.0)
    assert outer(x) == 10
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = outer(x)
    assert (y, tape.gradient(y, x)) == (25, 10)
    del outer, tape, y
    gc.collect()
    assert not context.context().has_function("graphopt_test_double")


def test_a_call_shows_its_partitions():
    function, x = tf.function(lambda x: tf.sin(x)), tf.ones(2)
    (graphs,) = tf_private.partition_graphs_of(lambda: function(x)).function_graphs
    assert "Sin" in {node.op for node in graphs.partition_graphs[0].node}


def test_the_order_in_which_a_saved_model_makes_its_variables(tmp_path):
    module = tf.Module()
    module.weights = [tf.Variable(0.0, name=f"w{n}") for n in range(5)]
    module.add = tf.function(lambda: module.weights[3] + module.weights[1], input_signature=[])
    tf.saved_model.save(module, tmp_path)
    made = []

    def note(create, **options):
        made.append(options["name"])
        return create(**options)

    with tf.variable_creator_scope(note):
        tf.saved_model.load(tmp_path)
    objects = read_saved_model(tmp_path).meta_graphs[0].object_graph_def
    names = [objects.nodes[n].variable.name for n in tf_private.loading_order(objects)]
    assert [name for name in names if name] == made
