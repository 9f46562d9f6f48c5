"""Matrix products, as BLIS builds them: packing, a macrokernel and microkernels."""
