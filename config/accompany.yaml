# A piano model that plays along with a melody, with three seeds on two cores in half an hour.
# With a copy of the MIDI files at hand, give their folder as the source.
results: results/accompany

datasets:
  songs:
    kind: midi
    source: pop909
    melody: MELODY
    sustain_pedal: false
    split: {validation: 0.03, test: 0.06}

experiments:
  duet:
    task: piano
    dataset: songs
    sweep: {seed: [1, 2, 3]}
    steps: 1200
    global_batch: 8
    micro_batch: 4
    schedule: {warmup_steps: 100}
    evaluate_every: 0
    keep_best: false
    checkpoint_every: 250
    model:
      mode: accompany
      width: 128
      layers: 3
      heads: 4
      feed_forward: 352
      max_seq_len: 256
      transpose: 3
      accompany: {songs: 12}
