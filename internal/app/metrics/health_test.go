package metrics

import (
	"errors"
	"fmt"
	"net/http"
	"testing"

	"github.com/ipoibd/ipoibd/datapath"
)

func TestProbes(t *testing.T) {
	running := datapath.Status{Name: "ibcm0", Carrier: true}
	waiting := datapath.Status{Name: "storage", Waiting: true, CarrierReason: "eth1 is down"}
	for name, c := range map[string]struct {
		server      *Server
		live, ready string
	}{
		"running":  {serve(t, nil, running), "200 ok\n", "200 ok\n"},
		"waiting":  {serve(t, nil, running, waiting), "200 ok\n", "503 storage is waiting: eth1 is down\n"},
		"stopping": {serve(t, errors.New("it has ended"), running), "503 it has ended\n", "503 it has ended\n"},
	} {
		for path, want := range map[string]string{"/livez": c.live, "/readyz": c.ready} {
			code, text := request(t, c.server, http.MethodGet, path)
			if got := fmt.Sprint(code, " ", text); got != want {
				t.Errorf("%s: %s answers %q, want %q", name, path, got, want)
			}
		}
	}
}
