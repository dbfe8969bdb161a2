# A piano model that trains on two cores in under half an hour.
# With a copy of the MIDI files at hand, give their folder as the source.
results: results/pop909

datasets:
  songs: {kind: midi, source: pop909, split: {train: 0.95, test: 0.05}}

experiments:
  piano:
    task: piano
    dataset: songs
    world_size: 2
    epochs: 1
    keep_best: false  # Choosing the best weights would set a tenth of the pieces aside.
    global_batch: 16
    micro_batch: 8
    evaluate_every: 500
    checkpoint_every: 500
    model: {width: 128, layers: 2, heads: 4, feed_forward: 352, max_seq_len: 256}
