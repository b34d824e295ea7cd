"""The kernels of each kind of network's hidden part, its *cell*.

A frame lays the network out as

    carry | inputs, t, 1 | hidden | trends | memory | other activations | adjoints of the layers' outputs

so that the cell reads `carry | inputs` and the output layer reads `inputs | hidden | trends`, each in
one product. A cell has two kernels, which both end on a barrier:

    forward(tile, frame, following, k)  fill `hidden`, and the next frame's carry and memory
    adjoint(tile, frame, adj, k)        from adj's hidden, carry and memory to its inputs, carry
                                        and memory, leaving each layer's output adjoint in the frame

`k` is the step, which is negative while the history is read.
"""
