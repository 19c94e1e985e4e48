//go:build packaging

package packaging

import (
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/ipoibd/ipoibd/test/interop/rig"
	"github.com/ipoibd/ipoibd/test/need"
)

// image is what `make image` built, as a node has it.
type image struct {
	name, root      string
	Entrypoint, Env []string
}

var makeImage = sync.OnceValues(func() ([]byte, error) {
	return exec.Command("make", "-C", checkout, "image", "DIST="+scratch+"/image").CombinedOutput()
})

func loadImage(t *testing.T) *image {
	t.Helper()
	need.Root(t)
	need.Tools(t, "make", "umoci", "skopeo")
	if out, err := makeImage(); err != nil {
		t.Fatalf("make image: %v\n%s", err, out)
	}
	archive, dir := scratch+"/image/ipoibd-image.tar", newDir(t)
	index := decode[struct {
		Manifests []struct{ Annotations map[string]string }
	}](t, run(t, "tar", "-xOf", archive, "index.json"))
	name := index.Manifests[0].Annotations["org.opencontainers.image.ref.name"]
	run(t, "skopeo", "copy", "oci-archive:"+archive+":"+name, "oci:"+dir+"/store:loaded")
	run(t, "umoci", "raw", "unpack", "--image", dir+"/store:loaded", dir+"/root")
	i := decode[struct{ Config *image }](t, run(t, "skopeo", "inspect", "--config", "oci:"+dir+"/store:loaded")).Config
	i.name, i.root = name, dir+"/root"
	return i
}

// librariesLoad has the image's own loader resolve every library that a card can call for.
func (i *image) librariesLoad(t *testing.T) {
	var libraries []string
	for _, pattern := range []string{"libibverbs.so.1", "libibumad.so.3", "libibverbs/*.so"} {
		found, _ := filepath.Glob(i.root + "/usr/lib/*/" + pattern)
		if found == nil {
			t.Fatalf("the image has no %s", pattern)
		}
		for _, path := range found {
			libraries = append(libraries, strings.TrimPrefix(path, i.root))
		}
	}
	s := newSpec(t, i.root, append(i.Entrypoint, "--version")...)
	s.Process.Env = []string{"LD_TRACE_LOADED_OBJECTS=1", "LD_PRELOAD=" + strings.Join(libraries, ":")}
	out := rig.Finish(t, s.start(t, rig.Host(t), crun).Process)
	if contains(t, out, "libmlx5", "librxe", "libnl-route"); strings.Contains(out, "not found") || strings.Contains(out, "ERROR") {
		t.Errorf("the image lacks a library:\n%s", out)
	}
}
