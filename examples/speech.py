"""Speaks three sentences with a trained Piper voice, from phonemes to sound in one call.

    python examples/speech.py [FOLDER]

Needs the `examples` extra. The voice comes from Hugging Face on the first run.

The whole voice is imported from its one ONNX file. It works out how long each phoneme lasts, so the
length of the sound depends on the data. It draws noise too, so it is compared with ONNX Runtime
with the noise turned off, and the WAV files are spoken with it on.

Then the vocoder is cut out of the same file, and streamed in chunks of two frames, which are 23 ms
of sound. ONNX Runtime has no streams, so it gets each chunk with as much context as makes it exact.
"""

import json
import sys
import time
import wave
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

import tinyconv as tc

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
LATENT, CHANNELS = "/Mul_7_output_0", 192
CHUNK, HOP = 2, 256  # frames, and the samples in one
SENTENCES = [
    "həlˈoʊ fɹʌm ɐ tˈaɪni kəmpˈaɪlɚ.",  # noqa: RUF001
    "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ.",  # noqa: RUF001
    "ɐ ɹˈeɪnboʊ ɪz ɐ mˌiːɾɪˌoːɹəlˈɑːdʒɪkəl fɪnˈɑːmɪnən ðæt ɪz kˈɔːzd baɪ "  # noqa: RUF001
    "ɹɪflˈɛkʃən, ɹɪfɹˈækʃən ænd dɪspˈɜːʒən ʌv lˈaɪt.",  # noqa: RUF001
]


def session(model, inputs, outputs):
    part = onnx.utils.Extractor(model).extract_model(inputs, outputs)
    return onnxruntime.InferenceSession(part.SerializeToString())


def voice_inputs(sentence, config, noise):
    ids, settings = config["phoneme_id_map"], config["inference"]
    spelled = [number for phoneme in "^" + sentence for number in ids[phoneme] + ids["_"]]
    spelled += ids["$"]
    scales = [
        noise * settings["noise_scale"],
        settings["length_scale"],
        noise * settings["noise_w"],
    ]
    return {
        "input": np.array([spelled]),
        "input_lengths": np.array([len(spelled)]),
        "scales": np.array(scales, np.float32),
    }


def streamed(stream, latent):
    starts = range(0, latent.shape[-1], CHUNK)
    pieces = [stream.push(latent[..., start : start + CHUNK]) for start in starts]
    return np.concatenate([*pieces, stream.flush()], -1).ravel()


def in_windows(vocoder, latent, context):
    pieces = []
    for start in range(0, latent.shape[-1], CHUNK):
        first = max(start - context, 0)
        (samples,) = vocoder.run(None, {LATENT: latent[..., first : start + CHUNK + context]})
        pieces.append(samples.ravel()[(start - first) * HOP :][: CHUNK * HOP])
    return np.concatenate(pieces)


def write_wav(path, samples, rate):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(np.round(samples * 32767).astype("<i2").tobytes())


def timed(function, *arguments):
    """The result, and the shortest of three runs in milliseconds."""
    times = []
    for _ in range(3):
        time.sleep(0.1)  # lets the other engine's workers stop spinning
        start = time.perf_counter()
        result = function(*arguments)
        times.append(time.perf_counter() - start)
    return result, min(times) * 1e3


def error_of(ours, theirs):
    """The largest difference, relative to the loudest sample."""
    if ours.size != theirs.size:
        return np.inf
    return np.abs(ours.ravel() - theirs.ravel()).max() / np.abs(theirs).max()


def speak(path, config, folder):
    """Runs the whole voice, and returns its worst error."""
    voice = tc.compile(
        tc.from_onnx(path, {"input": (1, "phonemes"), "input_lengths": (1,)}), seed=0
    )
    reference = onnxruntime.InferenceSession(path)
    rate, worst = config["audio"]["sample_rate"], 0.0
    for number, sentence in enumerate(SENTENCES, 1):
        inputs = voice_inputs(sentence, config, noise=0)
        (theirs,), their_ms = timed(reference.run, None, inputs)
        ours, our_ms = timed(partial(voice, **inputs))
        error = error_of(ours, theirs)
        worst = max(worst, error)
        print(
            f"sentence {number}: {ours.size / rate:.1f} s of speech, error {error:.0e}, "
            f"tinyconv {our_ms:.0f} ms, ONNX Runtime {their_ms:.0f} ms"
        )
        inputs = voice_inputs(sentence, config, noise=1)
        write_wav(folder / f"{number}-tinyconv.wav", voice(**inputs).ravel(), rate)
        write_wav(
            folder / f"{number}-onnxruntime.wav", reference.run(None, inputs)[0].ravel(), rate
        )
    return worst


def stream_vocoder(path, config):
    """Streams the vocoder on what the voice's front gives for one sentence. Returns the error."""
    graph = tc.from_onnx(path, {LATENT: (1, CHANNELS, "t")}, inputs=[LATENT])
    stream = tc.compile(graph, typical={"t": CHUNK}).stream()
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    inputs = voice_inputs(SENTENCES[1], config, noise=1)
    (latent,) = session(model, list(inputs), [LATENT]).run(None, inputs)
    vocoder = session(model, [LATENT], ["output"])

    (whole,) = vocoder.run(None, {LATENT: latent})
    windows, windows_ms = timed(in_windows, vocoder, latent, stream.latency)
    ours, our_ms = timed(streamed, stream, latent)
    error, rate = error_of(ours, whole), config["audio"]["sample_rate"]
    print(
        f"the vocoder in chunks: {ours.size / rate:.1f} s of speech, error {error:.0e}, "
        f"tinyconv {our_ms:.0f} ms, ONNX Runtime {windows_ms:.0f} ms; "
        f"the sound lags by at most {stream.latency * HOP / rate * 1e3:.0f} ms"
    )
    return max(error, error_of(windows, whole))


def main(folder):
    path, config_path = (
        hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json")
    )
    config = json.loads(Path(config_path).read_text(encoding="utf-8"))
    folder.mkdir(parents=True, exist_ok=True)
    voice_error, stream_error = speak(path, config, folder), stream_vocoder(path, config)
    print(f"wrote the WAV files to {folder}")
    return voice_error <= 1e-3 and stream_error <= 1e-4


if __name__ == "__main__":
    raise SystemExit(not main(Path(sys.argv[1] if sys.argv[1:] else "build/speech")))
