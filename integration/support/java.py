"""Java programs from Maven Central, as test servers and as peers. gpool itself needs none."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

KAFKA_VERSION = "4.3.1"
DEBEZIUM_VERSION = "3.6.3.Final"
# Sends a program's log to stderr. Without it, most of these programs log nothing at all.
LOGGER = ("org.slf4j:slf4j-api:2.0.17", "org.slf4j:slf4j-simple:2.0.17")
# For a program that lives for seconds, and shares a small machine with others.
SMALL = ("-Xmx400m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData")

_RESOLVED = Path(__file__).parents[2] / ".maven"
_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:build-classpath"
_DEPENDENCY = (
    "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
)
_PROJECT = """<project>
<modelVersion>4.0.0</modelVersion>
<groupId>gpool</groupId><artifactId>tests</artifactId><version>0</version>
<dependencies>{}</dependencies>
</project>"""


def class_path(*artifacts):
    """Return the jars of each `group:name:version` and of all it needs, as Java's `-cp` takes them.

    Maven downloads them into its own cache. It is slow to start, so its answer is kept too.
    """
    assert shutil.which("java") and shutil.which("mvn"), "this needs a JDK, 17 or later, and Maven"
    kept = _RESOLVED / hashlib.sha256(" ".join(artifacts).encode()).hexdigest()[:16]
    if not (kept.exists() and all(map(os.path.exists, kept.read_text().split(os.pathsep)))):
        _RESOLVED.mkdir(exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=_RESOLVED) as folder,
            open(_RESOLVED / "lock", "w") as lock,
        ):
            fcntl.flock(lock, fcntl.LOCK_EX)  # Two runs of Maven may spoil each other's downloads.
            dependencies = "".join(_DEPENDENCY.format(*each.split(":")) for each in artifacts)
            Path(folder, "pom.xml").write_text(_PROJECT.format(dependencies))
            command = ["mvn", "--batch-mode", "--quiet", _GOAL, "-Dmdep.outputFile=jars"]
            environment = {"MAVEN_OPTS": " ".join(SMALL)} | os.environ
            subprocess.run(command, cwd=folder, env=environment, stdout=2, check=True)
            Path(folder, "jars").replace(kept)
    return kept.read_text()


def java(artifacts, *arguments, tuning=SMALL):
    """Return the command that runs a main class or a `.java` file, with these jars at hand."""
    options = [
        *("-Dfile.encoding=UTF-8", "-Dstdout.encoding=UTF-8", "-Duser.timezone=UTC"),
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    ]
    return ["java", *tuning, *options, "-cp", class_path(*LOGGER, *artifacts), *map(str, arguments)]
