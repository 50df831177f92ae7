/* Opens an endpoint through libfabric, prints its address, and keeps it until the input ends. */
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <stdio.h>

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_ep *ep;

int main(void) {
    char address[65] = "";
    if (fi_getinfo(FI_VERSION(1, 9), NULL, NULL, 0, NULL, &info) ||
        fi_fabric(info->fabric_attr, &fabric, NULL) || fi_domain(fabric, info, &domain, NULL) ||
        fi_endpoint(domain, info, &ep, NULL) || fi_getname(&ep->fid, address, &(size_t){64}))
        return 1;
    puts(address);
    fflush(stdout);
    getchar();
    return fi_close(&ep->fid);
}
