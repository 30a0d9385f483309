from commands import assert_same, toy


def test_backends_agree_across_an_unfreezing_and_a_late_second_update(trained):
    jax, lightning = (
        trained(*toy(f"backend={b}", experiment="toy_gan")) for b in ("jax", "lightning")
    )
    assert_same(lightning, jax, 1e-5)
    assert len(jax.curve("train/critic_loss")) == 8
    assert (jax.curve("train/grad_norm") > 0.05).all()
