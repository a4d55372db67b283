"""What we work out of a script, against what bash passes to a stand-in for the trainer."""

import json
import subprocess
import sys

import pytest

from cluster_specs import InputError
from planner.trainers.reading.commands import commands_of
from planner.trainers.reading.documents import Unknown
from planner.trainers.reading.shell.script import Script

SCRIPTS = {
    "quotes": """a='x  y'; b="p $a  ${a}q"; train $a "$a" $b "$b" 'it'"'"'s' a\\ b "" x"$a"y "\\$a \\"q\\"" """,
    "arrays": 'a=(--x 1 # --no (2)\n "--y 2" \\\n); a+=("p q"); e=(); '
    'train ${a[@]} "${a[@]}" "${e[@]}" "${a[*]}" ${a[1]} ${#a[@]}',
    "strings of flags": 'A=" \\\n --x 1 \\\n --y 2"\nA+=" --z"\nA="${A}\n --w ${B:-3}"\ntrain $A',
    "arithmetic": "n=2; g=8; w=$(($n*g)); h=$((w / (n + 1) - 2**2)); let k=n*3; ((n++)); ((g+=2)); m=`expr $g \\* 2`\n"
    "train $w $h $k $n $g $m $[n+1] $((n % 2)) $((g > n))",
    "logic": "n=2; train $(( (n > 1) ? 4 : 5 )) $((n < 1 ? 4 : n * 3)) $((n && 7)) $((0 || n < 1)) $((!n)) $((1 << n))",
    "flags of a branch not taken": 'if false; then\n  A="--x 1"\nfi\nB=" --y ${B}"; train $A $B --z',
    "options of a shell": 'bash -e -u -c "train --a 1"',
    "fallbacks": 'a=; b=${b:=4}; train "${a:-x}" "${a-x}" ${b} ${b:+--on} ${c:+--off} ${1:-"d e"} "${u:-${v:-deep}}"',
    "trimming": "f=runs/llama.tar.gz; train ${f%.*} ${f%%.*} ${f#*/} ${f##*.} ${f/a/A} ${f//a/A} ${f^^} ${#f}",
    "if": 'P=fp8; N=4\nif [ $P = bf16 ]; then x=1; elif [[ "$P" == fp* && ! -z $N ]]; then x=2; else x=3; fi\n'
    'if [ $N -gt 8 -o "$P" != fp8 ]; then y=1; else y=2; fi\nif (( N > 2 )); then z=1; fi\n'
    '[ -z "$UNSET" ] && u=1 || u=2\ntest $N -eq 4 && v=1\nif [[ ( $N == 1 || $N == 4 ) && $P ]]; then w=1; fi\n'
    "train $x $y $z $u $v $w",
    "case": 'S=7B\ncase "$S" in 1B) l=16;; 7B|8B) l=32; h=4096 ;; *) exit 1;; esac\n'
    "case x in y) k=1;; *) k=2;; esac; train $l $h $k",
    "loops": 'A=; for i in 1 2 3; do A="$A $i"; done\ni=0; while [ $i -lt 3 ]; do i=$((i+1)); done; train $A $i',
    "options": "set -- --tp 4 --fast\nTP=1\nwhile [ $# -gt 0 ]; do "
    'case $1 in --tp) TP=$2; shift 2;; *) R=$1; shift;; esac; done\ntrain $TP $R "$@"',
    "functions": 'go() { local tp=$1; shift; train --tp $tp "$@"; }\ngo 2 --x "a b"',
    "eval": 'A="--x 1"; cmd="train $A --y \'2 3\'"; echo $cmd >/dev/null; eval $cmd',
    "nested shell": 'export N=2; C="train --n \\$N --m $N"; bash -c "$C"',
    "here-documents": "n=2\nread -r -d '' A << EOM\n--a $n --b\n--c ${n}\nEOM\nB=$(cat <<'E'\n--d 1\nE\n)\ntrain $A $B",
    "redirects": "X=1 train --a 1 \\\n --b 2 2>&1 --c 3 | cat",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_words_are_those_that_bash_gives(name, tmp_path):
    stand_in = tmp_path / "train"
    stand_in.write_text(f"#!{sys.executable} -IS\nimport json, sys\nprint(json.dumps(sys.argv[1:]))")
    stand_in.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    done = subprocess.run(["bash", "-c", SCRIPTS[name]], env=environment, capture_output=True, cwd=tmp_path, check=True)
    script = Script({}, lambda name: None)
    script.follow(SCRIPTS[name] + "\n")
    assert [command.words[1:] for command in script.commands if command.words[0] == "train"] == [
        json.loads(done.stdout)
    ]
    assert not script.doubts


def last_command(text, **variables):
    return commands_of("train.sh", text, variables).documents[-1]


def test_nothing_is_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = last_command(
        "touch a; N=$(touch b); eval 'touch c'; echo x > d\ncat > e <<E\nx\nE\ntrain --n $N --m $((N * 2))"
    )
    assert command.values == {"n": Unknown("$N"), "m": Unknown("$N")}
    assert not list(tmp_path.iterdir())


def test_what_a_branch_sets_is_not_known_if_its_condition_is_not():
    text = 'A="--a 1"; T=1; K=5\nif [ -d /data ]; then A="$A --fp8 on"; T=2; fi\n'
    text += "if ! ls x; then K=6; exit 1; fi\ntrain $A --t $T --k $K"
    values = last_command(text).values
    assert (values["a"], values["k"]) == (1, 5)
    assert values["fp8"].cause == values["t"].cause == "the test on line 2"


def test_what_is_not_known_is_named_by_the_variable_that_would_settle_it():
    text = 'P=$2; G=$(nvidia-smi -L | wc -l); D=<your data>\nif [ $P = fp8 ]; then A="--fp8 on"; fi\n'
    text += "train $A --gpus $G --data $D --out <some folder> --last 1"
    causes = {name: getattr(value, "cause", value) for name, value in last_command(text).values.items()}
    assert causes == {"fp8": "$2", "gpus": "$G", "data": "$D", "out": "<some folder>", "last": 1}
    values = last_command(text, P="fp8", G="4").values
    assert (values["fp8"], values["gpus"]) == ("on", 4)


@pytest.mark.parametrize("prompt", ["$ ", "me@node-1:~/lm$ ", "(env) root@a1b2:/work# ", "[me@node lm]$ "])
def test_a_prompt_is_dropped(prompt):
    command = last_command(f"{prompt}train --a 1")
    assert (command.words, command.values, command.doubts) == (("train",), {"a": 1}, ())


def test_a_setting_names_the_fallbacks_that_it_rests_on():
    text = (
        'N=${NODES:-2}; P=${PORT:-1}; [ -z "$BIG" ] && L=8 || L=64\ntrain --world $((N * 8)) --layers $L --x $1 --y 1'
    )
    assert last_command(text).rests_on == {"world": ("NODES",), "layers": ("BIG",)}
    assert last_command(text, NODES="4", BIG="1", **{"1": "a"}).values == {"world": 32, "layers": 64, "x": "a", "y": 1}


def test_slurm_sets_its_variables_from_the_header():
    line = "train --n ${SLURM_NNODES:-1} --g $SLURM_GPUS_ON_NODE"
    assert last_command(f"#SBATCH -N 4\n#SBATCH --gres=gpu:h100:8\n{line}").values == {"n": 4, "g": 8}
    assert last_command(line).values["n"] == Unknown("$SLURM_NNODES")


def test_flags_that_a_comment_cuts_off_are_reported():
    command = last_command("train --a 1 \\\n  # --b 2 \\\n  --c 3\n")
    assert command.values == {"a": 1} and "--c on line 3" in command.doubts[0]


@pytest.mark.parametrize(
    "text",
    [
        "f() { f; }; f",
        "a=xxxxxxxx; while true; do a=$a$a; done",
        "while true; do while true; do while true; do :; done; done; done",
        "c='eval $c'; eval $c",
    ],
)
def test_a_script_that_never_ends_is_refused(text):
    with pytest.raises(InputError, match=r"train\.sh: "):
        commands_of("train.sh", text, {})
