# shellcheck shell=bash
# Set-up shared by the scripts. It writes only to .venv/ and .local/ in the clone, and prints only to
# stderr. Each step leaves its stamp last, so one that was interrupted is redone.

ROOT=$(CDPATH='' cd -P -- "$(dirname -- "${BASH_SOURCE[0]}")/../.." && pwd)
VENV=$ROOT/.venv
LOCAL=$ROOT/.local
# shellcheck disable=SC2034
HADOOP_JARS=$LOCAL/hadoop-jars

say() { printf '%s\n' "$*" >&2; }
die() { say "$@"; exit 1; }
have() { command -v "$1" >/dev/null; }

# A short name for whatever arrives on stdin.
fingerprint() { cksum | tr ' ' -; }

# is_stamped FILE VALUE
is_stamped() { [[ -f $1 && $(<"$1") == "$2" ]]; }

# locked FILE COMMAND...: one at a time, where the system has flock.
locked() {
  mkdir -p "$(dirname -- "$1")"
  (
    if have flock; then flock -w 3600 9 || die "Gave up waiting for another script to release $1."; fi
    "${@:2}"
  ) 9>"$1"
}

# need_packages EXTRA: an extra from pyproject.toml, or '' for the package alone.
need_packages() {
  local extra=$1 stamp wanted
  wanted=$({ echo "$ROOT"; cat "$ROOT/pyproject.toml"; } | fingerprint)
  for stamp in "$VENV/.installed-$extra"*; do
    if is_stamped "$stamp" "$wanted" && [[ -x $VENV/bin/python ]]; then return; fi
  done
  locked "$LOCAL/setup.lock" install_packages "$extra" "$wanted" >&2
}

install_packages() {
  local extra=$1 wanted=$2 metadata
  if ! "$VENV/bin/python" -m pip --version &>/dev/null; then
    rm -f "$VENV"/.installed-*
    make_venv
  fi
  if is_stamped "$VENV/.installed-$extra" "$wanted"; then return; fi
  # pip writes INSTALLER after a package's files. Without it the package is half there, yet counts as installed.
  for metadata in "$VENV"/lib/python*/site-packages/*.dist-info; do
    [[ -e $metadata/INSTALLER ]] || rm -rf "$metadata"
  done
  say "Installing packages into $VENV; the first time takes a few minutes."
  (cd "$ROOT" && "$VENV/bin/python" -m pip install --quiet --editable ".${extra:+[$extra]}") ||
    die "pip failed, as shown above. Run this again to go on from there."
  echo "$wanted" >"$VENV/.installed-$extra"
}

# need_overlay NAME REQUIREMENT...: an environment in .local/NAME, with these packages over those of .venv/.
need_overlay() {
  local wanted
  wanted=$(echo "$ROOT" "$@" | fingerprint)
  if is_stamped "$LOCAL/$1/.installed" "$wanted" && [[ -x $LOCAL/$1/bin/python ]]; then return; fi
  locked "$LOCAL/setup.lock" install_overlay "$LOCAL/$1" "$wanted" "${@:2}" >&2
}

install_overlay() {
  local folder=$1 wanted=$2 site packages='import sysconfig; print(sysconfig.get_path("purelib"))'
  if is_stamped "$folder/.installed" "$wanted" && [[ -x $folder/bin/python ]]; then return; fi
  say "Installing ${*:3} into $folder."
  "$VENV/bin/python" -m venv --clear "$folder"
  site=$("$folder/bin/python" -c "$packages")
  "$VENV/bin/python" -c 'import sysconfig; print(f"import site; site.addsitedir({sysconfig.get_path('"'purelib'"')!a})")' \
    >"$site/base.pth"
  "$folder/bin/python" -m pip install --quiet --no-compile "${@:3}" || die "pip failed, as shown above. Run this again."
  echo "$wanted" >"$folder/.installed"
}

# extra_requirements EXTRA: those of a one-line extra in pyproject.toml, one a line.
extra_requirements() {
  sed -n "s/^$1 = \[\(.*\)\]$/\1/p" "$ROOT/pyproject.toml" | tr -d '" ' | tr , '\n'
}

make_venv() {
  local python
  for python in ${PYTHON:+"$PYTHON"} python3 python3.13 python3.12 python3.11 python3.10; do
    if "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
      rm -f "$VENV"/bin/python*  # venv keeps links that are there, even dead ones
      rm -rf "$VENV"/lib/python*/site-packages/pip-*.dist-info
      "$python" -m venv "$VENV"
      return
    fi
  done
  die "Install Python 3.10 or later with its venv module (Debian: apt-get install python3-venv)."
}

# Run Spark from the clone's environment, whatever Spark the shell is set up for.
use_own_spark() {
  unset SPARK_HOME SPARK_CONF_DIR SPARK_REMOTE HADOOP_CONF_DIR YARN_CONF_DIR PYSPARK_SUBMIT_ARGS
  export PATH=$VENV/bin:$PATH PYSPARK_PYTHON=$VENV/bin/python PYSPARK_DRIVER_PYTHON=$VENV/bin/python
  export SPARK_LOCAL_IP=127.0.0.1
}

# pyspark_home PYTHON: the folder with that environment's bin/spark-submit and jars/.
pyspark_home() {
  "$1" -c 'import importlib.util as u; print(u.find_spec("pyspark").submodule_search_locations[0])' 2>/dev/null ||
    die "$1 has no PySpark. Install it there, or set SPARK_HOME."
}

is_recent_java() {
  [[ $("$1" -version 2>&1) =~ version\ \"([0-9]+) ]] && ((BASH_REMATCH[1] >= 17))
}

# Leaves Java 17 or later as `java` on PATH, and JAVA_HOME either unset or pointing at it.
need_java() {
  if [[ -z ${JAVA_HOME:-} ]] || ! is_recent_java "$JAVA_HOME/bin/java"; then
    unset JAVA_HOME
    if is_recent_java java; then return; fi
    is_recent_java "$LOCAL/java/bin/java" || locked "$LOCAL/setup.lock" install_java >&2
    export JAVA_HOME=$LOCAL/java
  fi
  export PATH=$JAVA_HOME/bin:$PATH
}

install_java() {
  local method home python=$VENV/bin/python
  if is_recent_java "$LOCAL/java/bin/java"; then return; fi
  [[ -x $python ]] || python=python3
  rm -f "$LOCAL/java" "$LOCAL/java.log"
  for method in java_from_apt java_from_conda; do
    rm -rf "$LOCAL/jdk"
    "$method" "$LOCAL/jdk" >>"$LOCAL/java.log" 2>&1 || continue
    for home in "$LOCAL"/jdk/usr/lib/jvm/java-*-openjdk-* "$LOCAL/jdk/lib/jvm" "$LOCAL/jdk"; do
      if is_recent_java "$home/bin/java"; then
        "$python" "$ROOT/scripts/lib/trust_store.py" "$home/lib/security/cacerts"
        ln -s "${home#"$LOCAL"/}" "$LOCAL/java"
        say "Found no Java 17 or later, so put one in $LOCAL/jdk."
        return
      fi
    done
  done
  die "Install Java 17 or later (Debian: apt-get install default-jre-headless), or point JAVA_HOME at one."
}

# Unpacks the distribution's package, which needs no root.
java_from_apt() (
  mkdir -p "$1" && cd "$1" || exit
  apt-get download openjdk-17-jre-headless || apt-get download openjdk-21-jre-headless || exit
  dpkg -x ./*.deb . && rm ./*.deb || exit
  # Its configuration files are links to where they would be if it had been installed.
  find usr/lib/jvm -type l -lname '/etc/*' | while IFS= read -r link; do
    ln -sfr ".$(readlink "$link")" "$link"
  done
)

java_from_conda() { from_conda "$1" openjdk=17; }

# from_conda FOLDER PACKAGE...
from_conda() {
  local conda settings=${CONDARC:-$HOME/.condarc}
  [[ -f $settings ]] || settings=$LOCAL/conda/.condarc
  mkdir -p "$LOCAL/conda" && touch "$LOCAL/conda/.condarc"
  for conda in micromamba mamba conda; do
    have "$conda" || continue
    # A HOME of its own keeps conda's caches and its list of environments inside the clone.
    CONDARC=$settings HOME=$LOCAL/conda CONDA_PKGS_DIRS=$LOCAL/conda/pkgs \
      "$conda" create --yes --prefix "$1" --override-channels --channel conda-forge "${@:2}" && return
  done
  return 1
}

need_hadoop_jars() { need_jars hadoop; }

# need_jars NAME: those of scripts/lib/NAME-jars.txt, in .local/NAME-jars/.
need_jars() {
  local wanted
  wanted=$(fingerprint <"$ROOT/scripts/lib/$1-jars.txt")
  if is_stamped "$LOCAL/$1-jars/.complete" "$wanted"; then return; fi
  need_packages ''
  need_java
  locked "$LOCAL/setup.lock" fetch_jars "$1-jars" "$wanted" >&2
}

fetch_jars() {
  local list=$1.txt folder=$LOCAL/$1 wanted=$2 spark_home group artifact version sha256 jar
  if is_stamped "$folder/.complete" "$wanted"; then return; fi
  say "Fetching jars into $folder."
  spark_home=$(pyspark_home "$VENV/bin/python")
  rm -rf "$folder" "$LOCAL/ivy"
  mkdir -p "$folder"
  while read -r group artifact version sha256; do
    jar=$artifact-$version.jar
    if [[ -f $spark_home/jars/$jar ]] && has_sha256 "$spark_home/jars/$jar" "$sha256"; then
      cp "$spark_home/jars/$jar" "$folder"
      continue
    fi
    # Spark ships Ivy for its --packages option, so Maven need not be installed.
    (cd "$folder" && java -Dsun.net.client.default{Connect,Read}Timeout=60000 \
      -cp "$spark_home/jars/*" org.apache.ivy.Main -cache "$LOCAL/ivy" \
      -settings "${SPARKTRAIN_IVY_SETTINGS:-$ROOT/scripts/lib/ivy-central.xml}" -notransitive \
      -dependency "$group" "$artifact" "$version" -retrieve '[artifact]-[revision].[ext]') \
      </dev/null &>"$LOCAL/ivy.log" || die "Could not fetch $jar from Maven Central; see $LOCAL/ivy.log."
    has_sha256 "$folder/$jar" "$sha256" || die "$jar does not match its checksum in $list."
  done < <(grep -v '^#' "$ROOT/scripts/lib/$list")
  rm -rf "$LOCAL/ivy"
  echo "$wanted" >"$folder/.complete"
}

has_sha256() {
  [[ $(if have sha256sum; then sha256sum; else shasum -a 256; fi <"$1") == "$2 "* ]]
}
