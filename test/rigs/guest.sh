# shellcheck shell=bash disable=SC2154,SC2317
# What rxe-vm and ib-vm share: each runs a command in one QEMU guest.
#
# Options of both:
#   --tap NAME    connect the guest's eth0 to this existing TAP and take its
#                 MTU; without it, eth0 is a dummy
#   --addr CIDR   address for eth0, IPv4 or IPv6; repeatable (192.0.2.1/24)
#   --share DIR   the one host directory the guest can write, at the same path
#                 (default: a temporary one)
#   --cpus N      virtual CPUs (1)
#   --timeout S   stop the guest after S seconds, boot included (300)
#   --prepare     alone: fill the cache, which needs the network, and exit
#
# COMMAND runs under Debian's kernel, as root in the current directory. The
# guest sees the host's files read-only, under an overlay in RAM, so host
# binaries run unchanged; it keeps what it has once seen of a name. Of the
# environment only PATH is passed; stdin is /dev/null. The kernel is downloaded
# into a cache, never installed; delete the cache to pick up a newer one.
#
# Exit status: that of COMMAND; 124 on timeout; 125 if the rig itself failed.
#
# Environment: VM_CACHE (~/.cache/ipoibd-vm), VM_MEMORY (1G), and VM_KERNEL,
# the kernel metapackage (linux-image-6.12-amd64).
#
# Needs an amd64 Debian host with these packages:
#   qemu-system-x86 busybox-static cpio kmod xz-utils zstd iproute2
#   ibverbs-providers

# A rig sources this file, calls parse, prepare and boot, and defines:
#   options   its own options; --NAME VALUE sets $NAME
#   modules   what to load at boot
#   sources   the files that go into its initramfs
#   build     a function that calls build_initramfs
#   set_up    a function that makes the RDMA device, in the guest

set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

rig=${0##*/}
meta=${VM_KERNEL:-linux-image-6.12-amd64}
cache=$(realpath -m "${VM_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ipoibd-vm}")
kernel=$cache/$meta

die() { echo "$rig: $*" >&2; exit 125; }

need() {
	local pkg missing=''
	for pkg; do
		[[ $(dpkg-query -Wf '${db:Status-Status}' "$pkg" 2>/dev/null) == installed* ]] || missing+=" $pkg"
	done
	[[ -z $missing ]] || die "missing Debian packages; run: apt-get install$missing"
}

parse() {
	tap='' addrs=() share='' cpus=1 timeout=300
	while (($#)) && [[ $1 != -- ]]; do
		if [[ $1 == --prepare ]]; then
			prepare
			exit
		fi
		if [[ $1 == -h || $1 == --help ]]; then
			sed -sn '3,/^$/s/^# \?//p' "$0" "${BASH_SOURCE[0]}"
			exit
		fi
		[[ " --tap --addr --share --cpus --timeout ${options[*]} " == *" $1 "* ]] || die "unknown option $1 (try --help)"
		[[ -n ${2-} && $2 != -- ]] || die "$1 needs a value"
		if [[ $1 == --addr ]]; then addrs+=("$2"); else printf -v "${1#--}" %s "$2"; fi
		shift 2
	done
	(($# > 1)) || die "no command given (try --help)"
	command=("${@:2}")
	((${#addrs[@]})) || addrs=(192.0.2.1/24)
	[[ $cpus =~ ^[1-9][0-9]*$ && $timeout =~ ^[1-9][0-9]*$ ]] ||
		die "--cpus and --timeout take a positive integer"
	[[ -z $share || -d $share && -w $share ]] || die "$share is not a writable directory"

	# Give QEMU only a TAP that exists: as root it would quietly create one.
	nic=() mtu=4200 # room for a path MTU of 4096
	if [[ -n $tap ]]; then
		[[ $(ip -d -o link show dev "$tap" 2>/dev/null) =~ mtu\ ([0-9]+).*tun\ type\ tap ]] ||
			die "no TAP named $tap in this network namespace"
		mtu=${BASH_REMATCH[1]}
		# Guests that share a bridge need distinct, repeatable MAC addresses.
		mac=52:54$(md5sum <<<"$tap ${addrs[*]}" | sed -E 's/(.{8}).*/\1/; s/../:&/g')
		nic=(-netdev "tap,id=net,ifname=$tap,script=no,downscript=no"
			-device "virtio-net-pci,netdev=net,mac=$mac,romfile=")
	fi
}

# unpack DIR VERSION PACKAGE...
unpack() {
	local dir=$1 version=$2 deb
	shift 2
	(cd "$dir" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "${@/%/=$version}" >&2) ||
		die "cannot download $* $version; run apt-get update, and delete $cache"
	for deb in "$dir"/*.deb; do
		dpkg-deb -x "$deb" "$dir"
		rm "$deb"
	done
}

# fetch_kernel unpacks the package that the metapackage points to in $kernel.
fetch_kernel() {
	local pkg tmp=$kernel.tmp
	pkg=$(LC_ALL=C apt-cache depends "$meta" 2>/dev/null |
		awk '/Depends: linux-image-/ && !n++ { print $2 }') || true
	[[ -n $pkg ]] || die "apt does not know $meta; run apt-get update, or set VM_KERNEL"
	echo "$rig: fetching $pkg into $cache" >&2
	rm -rf "$tmp" && mkdir "$tmp"
	LC_ALL=C apt-cache policy "$pkg" | awk '/Candidate:/ { print $2 }' >"$tmp/version"
	unpack "$tmp" "$(<"$tmp/version")" "$pkg"
	[[ -d $tmp/lib ]] || ln -s usr/lib "$tmp/lib" # newer packages use /usr/lib
	depmod -b "$tmp" "$(ls "$tmp/lib/modules")"
	# Decompressing under emulation takes seconds, so do it once, here. The
	# x86 boot header gives the size of the setup code and the payload's place.
	local image=("$tmp"/boot/vmlinuz-*) sectors offset size
	sectors=$(od -An -tu1 -j497 -N1 "${image[0]}")
	read -r offset size < <(od -An -tu4 -j584 -N8 "${image[0]}")
	dd if="${image[0]}" bs=1M iflag=skip_bytes,count_bytes status=none \
		skip=$(((sectors + 1) * 512 + offset)) count=$((size - 4)) |
		zstd -dcf | xz -dcf >"$tmp/vmlinux"
	mv "$tmp" "$kernel"
}

# build_initramfs packs busybox, the modules in load order, those given as files, and /init.
build_initramfs() {
	local tmp=$initramfs.d ko n=100
	rm -rf "$tmp" && mkdir -p "$tmp"/{bin,ko,host,ram,root,share}
	cp /bin/busybox "$tmp/bin/"
	for ko in $(modprobe -C /dev/null -d "$kernel" -S "$(ls "$kernel/lib/modules")" -aD \
		virtio_pci virtio_net 9pnet_virtio 9p overlay dummy tun veth ib_uverbs ib_umad "${modules[@]}" |
		awk '$1 == "insmod" && !seen[$2]++ { print $2 }') "$@"; do
		n=$((n + 1))
		xz -dcf "$ko" >"$tmp/ko/$n-$(basename "$ko" .xz)"
	done
	cat >"$tmp/init" <<-'INIT'
		#!/bin/busybox sh
		set -e
		for ko in /ko/*; do busybox insmod "$ko"; done
		opts=trans=virtio,version=9p2000.L,msize=512000
		busybox mount -t 9p -o "$opts,ro,cache=loose" host /host
		busybox mount -t tmpfs ram /ram
		busybox mkdir -m 755 /ram/upper /ram/work
		busybox mount -t overlay -o lowerdir=/host,upperdir=/ram/upper,workdir=/ram/work root /root
		busybox mount -t proc proc /root/proc
		busybox mount -t sysfs sys /root/sys
		busybox mount -t devtmpfs dev /root/dev
		busybox mount -t 9p -o "$opts" share /share
		. "/share/$vm_job/boot"
	INIT
	chmod +x "$tmp/init"
	(cd "$tmp" && find . | cpio -o -H newc -R 0:0 --quiet) >"$initramfs.tmp"
	rm -rf "$tmp" && mv "$initramfs.tmp" "$initramfs"
}

# prepare fills the cache. The initramfs is made again when the rig has changed.
prepare() {
	need qemu-system-x86 busybox-static cpio kmod xz-utils zstd iproute2 ibverbs-providers
	initramfs=$kernel/initramfs-$(cat "$0" "${BASH_SOURCE[0]}" "${sources[@]}" | md5sum | cut -c-8)
	mkdir -p "$cache" || die "cannot create $cache"
	(
		flock 9 # several guests may start at once
		[[ -d $kernel ]] || fetch_kernel
	) 9>"$cache/lock" &
	wait $! || die "cannot prepare the kernel in $cache"
	(
		flock 9
		[[ -f $initramfs ]] || build
	) 9>"$kernel/lock-$rig" &
	wait $! || die "cannot make $initramfs"
}

# guest runs as the guest's PID 1, on the host's files. It is sent over as text.
guest() {
	set -eo pipefail
	trap 'busybox reboot -f' EXIT # QEMU exits on reboot
	ln -s /proc/self/fd /dev/fd
	ln -s fd/0 /dev/stdin && ln -s fd/1 /dev/stdout && ln -s fd/2 /dev/stderr
	mkdir -p /dev/pts /dev/shm /lib/modules
	busybox mount -t devpts pts /dev/pts
	busybox mount --bind "$kernel/lib/modules" /lib/modules # for modprobe
	echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
	[[ -n $tap ]] || ip link add eth0 type dummy
	echo 0 >/proc/sys/net/ipv6/conf/eth0/accept_dad
	ip link set lo up
	ip link set eth0 mtu "$mtu" up
	set_up
	cd "$cwd"
	ulimit -l unlimited
	export HOME=/root
	# In a PID namespace, whatever COMMAND leaves running ends with it.
	local status=0
	{
		unshare --pid --fork --mount-proc sh -c '"$@"; exit' "$rig" "${command[@]}" \
			</dev/null 2>&1 >&3 3>&- | cat >>"$job/stderr"
	} 3>&1 | cat >>"$job/stdout" || status=$?
	echo "$status" >"$job/status"
}

# boot [QEMU OPTION]... runs the guest, and exits as its command did.
boot() {
	# The job directory carries the command in, and its output and status out.
	scratch=$(mktemp -d) job='' qemu=''
	trap '[[ -z $qemu ]] || kill "$qemu" 2>/dev/null || true; wait; rm -rf "$job" "$scratch"' EXIT
	trap 'exit 130' INT
	trap 'exit 143' TERM
	share=$(realpath "${share:-$scratch}")
	job=$(mktemp -d "$share/.$rig-XXXXXX") cwd=$PWD
	touch "$job/stdout" "$job/stderr" "$scratch/console"
	{
		declare -p PATH rig kernel tap mtu addrs share job cwd command
		declare -f set_up guest
		echo guest
	} >"$job/guest"
	cat >"$job/boot" <<-BOOT
		busybox mkdir -p /root${share@Q}
		busybox mount --move /share /root${share@Q}
		exec busybox switch_root /root /bin/bash ${job@Q}/guest
	BOOT

	# Always emulate, so that a run behaves the same with and without /dev/kvm.
	# CMPXCHG16B is left out: QEMU 7.2 can leave stray bits in the flags at that
	# instruction, which the kernel's slab allocator uses on every call.
	timeout --foreground -k 5 "$timeout" qemu-system-x86_64 \
		-nodefaults -no-user-config -display none -no-reboot \
		-accel tcg -cpu Nehalem,-cx16 -smp "$cpus" -m "${VM_MEMORY:-1G}" \
		-kernel "$kernel/vmlinux" -initrd "$initramfs" -serial "file:$scratch/console" \
		-append "console=ttyS0 quiet panic=-1 oops=panic mitigations=off no_timer_check cryptomgr.notests vm_job=${job##*/}" \
		-virtfs local,path=/,mount_tag=host,security_model=none,multidevs=remap,readonly=on \
		-virtfs "local,path=${share//,/,,},mount_tag=share,security_model=none,multidevs=remap" \
		"${nic[@]}" "$@" </dev/null >>"$scratch/console" 2>&1 &
	qemu=$!
	tail -s 0.1 -c +1 -f --pid="$qemu" "$job/stdout" &
	tail -s 0.1 -c +1 -f --pid="$qemu" "$job/stderr" >&2 &
	result=0
	wait "$qemu" || result=$?
	qemu=''
	wait

	if [[ -s $job/status ]]; then
		# A kernel warning is worth seeing even when the command ran to its end.
		grep -B 12 -A 25 'Call Trace:' "$scratch/console" >&2 || true
		exit "$(<"$job/status")"
	fi
	tail -n 100 "$scratch/console" >&2
	((result == 124 || result == 137)) || die "the guest stopped before the command ended; its console is above"
	echo "$rig: timed out after $timeout s" >&2
	exit 124
}
