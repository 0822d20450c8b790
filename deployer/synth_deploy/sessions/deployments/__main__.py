"""Uploads the optimizer's libraries for a pending session, after its deploy has returned."""

import sys

from synth_deploy.sessions.places import service_of

if __name__ == "__main__":
    service = service_of(sys.argv[1])
    service.runners.install(service.runners.choose(service.storage.get(sys.argv[1])))
