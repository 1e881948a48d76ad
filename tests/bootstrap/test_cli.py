def test_a_bootstrap_keeps_its_identity_and_its_port_to_itself(commands):
    process, ready = commands.start("home", "bootstrap", "start")
    listen, identity = ready["address"].split("/p2p/")
    message = commands.mistake("bootstrap", "start", "--home", "other", "--listen", listen)
    assert "already in use" in message
    process.terminate()
    assert process.wait() == 0
    assert commands.start("home", "bootstrap", "start")[1]["address"].endswith(identity)
