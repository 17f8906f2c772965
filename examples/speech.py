"""Speaks three sentences with a trained Piper voice, whose vocoder runs in tinyconv.

    python examples/speech.py [FOLDER]

Needs the `examples` extra. The voice comes from Hugging Face on the first run.

The vocoder is cut out of the ONNX file as it is, and streamed in chunks of two frames, which are
23 ms of sound. ONNX Runtime has no streams, so it gets the whole sentence, or else each chunk with
as much context as makes it exact. The front of the voice is random, so it runs once, in ONNX
Runtime, and all get its result.
"""

import json
import sys
import time
import wave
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


def front_inputs(sentence, config):
    ids, settings = config["phoneme_id_map"], config["inference"]
    spelled = [number for phoneme in "^" + sentence for number in ids[phoneme] + ids["_"]] + ids[
        "$"
    ]
    scales = [settings["noise_scale"], settings["length_scale"], settings["noise_w"]]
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


def main(folder):
    path, config_path = (
        hf_hub_download("rhasspy/piper-voices", VOICE + end) for end in ("", ".json")
    )
    config = json.loads(Path(config_path).read_text(encoding="utf-8"))
    graph = tc.from_onnx(path, {LATENT: (1, CHANNELS, "t")}, inputs=[LATENT])
    stream = tc.compile(graph, typical={"t": CHUNK}).stream()

    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    front = session(model, ["input", "input_lengths", "scales"], [LATENT])
    vocoder = session(model, [LATENT], ["output"])
    folder.mkdir(parents=True, exist_ok=True)
    rate, worst = config["audio"]["sample_rate"], 0.0
    print(f"the sound lags by at most {stream.latency * HOP / rate * 1e3:.0f} ms")
    for number, sentence in enumerate(SENTENCES, 1):
        (latent,) = front.run(None, front_inputs(sentence, config))
        (theirs,), their_ms = timed(vocoder.run, None, {LATENT: latent})
        windows, windows_ms = timed(in_windows, vocoder, latent, stream.latency)
        ours, our_ms = timed(streamed, stream, latent)
        error, off = (
            np.abs(y - theirs.ravel()).max() / np.abs(theirs).max() for y in (ours, windows)
        )
        worst = max(worst, error, off)
        write_wav(folder / f"{number}-tinyconv.wav", ours, rate)
        write_wav(folder / f"{number}-onnxruntime.wav", theirs.ravel(), rate)
        print(
            f"sentence {number}: {len(ours) / rate:.1f} s of speech, error {error:.0e}, "
            f"tinyconv in chunks {our_ms:.0f} ms, ONNX Runtime in chunks {windows_ms:.0f} ms "
            f"and whole {their_ms:.0f} ms"
        )
    print(f"wrote the WAV files to {folder}")
    return worst <= 1e-4


if __name__ == "__main__":
    raise SystemExit(not main(Path(sys.argv[1] if sys.argv[1:] else "build/speech")))
