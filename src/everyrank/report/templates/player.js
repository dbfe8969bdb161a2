// Plays a piece with oscillators, so that the page needs no sound font and no network.
let playing = null;

function schedule(audio, notes) {
  const limiter = audio.createDynamicsCompressor();
  limiter.connect(audio.destination);
  const wave = audio.createPeriodicWave([0, 0, 0, 0, 0, 0], [0, 1, 0.45, 0.2, 0.1, 0.04]);
  let end = 0;
  for (const [start, duration, pitch, velocity] of notes) {
    const from = audio.currentTime + 0.1 + start;
    const tone = new OscillatorNode(audio, { periodicWave: wave, frequency: 440 * 2 ** ((pitch - 69) / 12) });
    const volume = new GainNode(audio, { gain: 0 });
    volume.gain.setTargetAtTime(0.25 * velocity / 127, from, 0.002);
    volume.gain.setTargetAtTime(0, from + 0.009, 0.9);
    volume.gain.setTargetAtTime(0, from + duration, 0.04);
    tone.connect(volume).connect(limiter);
    tone.start(from);
    tone.stop(from + duration + 0.3);
    end = Math.max(end, start + duration + 0.5);
  }
  return end;
}

function stop() {
  if (!playing) return;
  clearTimeout(playing.timer);
  playing.audio.close();
  playing.button.textContent = "Play";
  playing = null;
}

for (const button of document.querySelectorAll("button[data-notes]")) {
  button.addEventListener("click", () => {
    const wasPlaying = playing?.button === button;
    stop();
    if (wasPlaying) return;
    const audio = new AudioContext();
    const seconds = schedule(audio, JSON.parse(button.dataset.notes));
    playing = { audio, button, timer: setTimeout(stop, seconds * 1000) };
    button.textContent = "Stop";
  });
}
